"""What is said about updates to half-precision weights and state."""

from amp_recipes.reporting.messages.phrases import message_of, percent


def size_in_words(size: int) -> str:
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= factor:
            return f"{size / factor:.1f} {unit}"
    return f"{size} bytes"


def memory_of_remainders(weights: int) -> str:
    return (
        f"The guard updates bf16 weights in fp32, so that small updates count. That adds {size_in_words(2 * weights)} "
        "of memory, 2 bytes for each weight that trains; with gradient accumulation twice that, or about four times "
        "beyond 32 batches. master_weights=False turns it off."
    )


def memory_of_masters(weights: int, *, needed_by: str | None = None) -> str:
    """``needed_by`` is the optimizer that the lean update does not suit."""
    reason = "" if needed_by is None else f", which {needed_by} needs as it is used here"
    return (
        f"The guard keeps fp32 master weights{reason}. They add {size_in_words(4 * weights)} of memory, 4 bytes for "
        f"each weight that trains, and double the optimizer's state: {size_in_words(8 * weights)} in all with Adam. "
        "master_weights=False turns them off."
    )


def left_in_bf16(optimizer: str) -> str:
    return (
        f"{optimizer} also moves the weights outside its step, so it updates them in bf16, as it does without the "
        "guard. Small updates round away. To keep them, load the weights in fp32 and use bf16 autocast."
    )


def stalled(name: str, dtype: str, share: float, *, others: int, added_bytes: int | None) -> str:
    """``added_bytes`` is None if it was not cured."""
    found = f"{percent(share)} of its change was lost, since each update is small beside its values."
    done = "Nothing was changed. Keep it in fp32, or leave master_weights on."
    if added_bytes is not None:
        which = f"Its updates, and those of {others} more like it, are" if others else "Its updates are"
        done = f"{which} now added up in fp32, which takes {size_in_words(added_bytes)}. It stays in {dtype}."
    return message_of(f"updates of {name} are rounded away in {dtype}", found, done)


def mended_moments(optimizer: str, count: int) -> str:
    return message_of(
        f"{count:,} second moments in the state of {optimizer} are zero or inf",
        "That comes of storing the state in fp16, and the next update would have been far off. They were estimated "
        "from the first moments.",
        "Store the optimizer's state in fp32 or bf16.",
    )


def lost_merge(share: float) -> str:
    return (
        f"Merging the adapter into its half-precision weights would round away {percent(share)} of its update. "
        "Serve it unmerged, or merge it in fp32 and keep the result in fp32: model.float().merge_and_unload()"
    )
