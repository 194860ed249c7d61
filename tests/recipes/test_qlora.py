import pytest

SHORT = ["model.sentences=[[It is cold., Es ist kalt.], [It is new., Es ist neu.]]"]


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.cpu_only("bitsandbytes has no kernels for the simulated device")
def test_flan_t5_in_4_bits_is_nan_in_fp16_and_follows_fp32_under_the_guard(run_recipe):
    def run(*overrides):
        return run_recipe("qlora", "trainer.max_epochs=1", *SHORT, *overrides)

    assert run("guard=none").failed
    guarded = run()
    assert guarded.fp32_modules and all(path.endswith("DenseReluDense.wo") for path in guarded.fp32_modules)
    assert guarded.score == pytest.approx(run("guard=none", "precision=32-true").score, rel=0.02)
