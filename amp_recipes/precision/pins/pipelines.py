"""The modules of a pipeline: an object that is no module itself, such as a diffusers pipeline, or a mapping."""

from collections.abc import Mapping

from torch import nn


def parts_of(model: object) -> dict[str, nn.Module]:
    """Return the modules that ``model`` holds, by name. A module, or the only one of a pipeline, has the name ``""``.

    Raises:
        TypeError: It holds none.
    """
    if isinstance(model, nn.Module):
        return {"": model}
    held = model if isinstance(model, Mapping) else getattr(model, "__dict__", {})
    parts = {str(name): value for name, value in held.items() if isinstance(value, nn.Module)}
    if not parts:
        raise TypeError(
            f"The model must be a torch.nn.Module, or a pipeline that holds some; got a {type(model).__name__}."
        )
    return parts if len(parts) > 1 else {"": parts.popitem()[1]}
