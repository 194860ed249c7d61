"""A seeded fault campaign: `python -m benchmarks.campaign`. All its faults and data are simulated.

**Faults.** A draw picks one of four tiny architectures, one of five precisions, 3 to 6 batches, an accumulation of 1 to
3, an optimizer, a loss scale, and a fault: its cause, module, pass and batches. Every tenth draw has two gloo ranks,
and the fault strikes one. Each draw runs once with its fault and once without.

The weights, buffers, optimizer state, a metric, a counter and the logged loss must then equal, bit for bit and on every
rank, those of unguarded Lightning doing the right thing by hand:

    healthy, or retried    the run without the fault
    pinned                 `keep_in_fp32` on the drawn module, from the faulty batch on
    skipped                the run in which that rank leaves out that batch
    stopped                the run up to the faulty batch

Half-precision weights get masters, whose reference is autocast over fp32 weights; the lean update is not covered. The
reference follows the guard only where several outcomes are right, as with the scale to back off to. A run is also
mishandled if it hangs, crashes, or has a needless or missing pin or stop. In the table, "and place" asks for the right
module and rank beside the cause, and "or listed" for a message that names the right module among several.

A healthy step has no hooks, so some faults leave too little evidence. They count in the total, and their misses do not
fail the command:

    result not kept           autograd has not saved the faulty op's result, so the next op looks as guilty
    shows only in backward    the loss was finite, so the saved tensors were freed
    transient, backward       all the ops between two weights corrupt the same gradients
    beside an overflow        the step needed a lower scale anyway, and the fault is gone by then
    hidden                    a saturating op makes the inf finite

**Twins.** One script learns a regression for 150 batches of bad data, with `AmpGuard()` and without: wild values,
bursts, heavy tails or a change of scale. Half of the pairs use `16-mixed`, whose GradScaler shields the unguarded run.
A run's error is that of its last weights on 512 clean held-out samples, over that of predicting zero, and at 1 or NaN
it is ruined. A run that the guard stopped is judged like any other. It is worse if its error is above twice its twin's
plus 0.05 and the twin is not ruined, and better the other way round. A pair fails if the guarded run is worse or goes
on with a non-finite weight, or if either run hangs or crashes.
"""
