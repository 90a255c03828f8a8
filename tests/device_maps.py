"""Hand-written device maps, for any family."""

from accelerate import dispatch_model
from accelerate.utils import set_module_tensor_to_device


def dispatched(model, places):
    """Spread a model as `from_pretrained(device_map=places)` does. A CPU among the places computes its own part."""
    for name in places.keys() & dict(model.named_parameters()):  # accelerate itself moves only modules
        set_module_tensor_to_device(model, name, places[name])
    main_device = "cpu" if "cpu" in places.values() else min(places.values())
    return dispatch_model(model, places, main_device, skip_keys=model._skip_keys_device_placement)


def device_map(model, before, after, cut, rest=None):
    """Decoder layers up to `cut` go to `before`, later ones and the head to `after`, all else to `rest`."""
    decoder = next(name for name, module in model.named_modules() if module is model.get_decoder())
    parents = [".".join(decoder.split(".")[:depth]) for depth in range(decoder.count(".") + 2)]
    places = {}
    for parent in parents:
        module = model.get_submodule(parent)
        for name, _ in (*module.named_children(), *module.named_parameters(recurse=False)):
            places[f"{parent}.{name}".lstrip(".")] = after if name in ("lm_head", "norm") else rest or before
    places |= {
        f"{decoder}.layers.{index}": before if index <= cut else after
        for index in range(len(model.get_decoder().layers))
    }
    return {name: place for name, place in places.items() if name not in (*parents, f"{decoder}.layers")}


def units(model):
    """The names of the parts that `device_map="auto"` places whole, in its order."""

    def within(prefix, module):
        children = dict(module.named_children())
        if not children or type(module).__name__ in model._no_split_modules:
            return [prefix.rstrip(".")]
        own = [prefix + name for name, _ in module.named_parameters(recurse=False)]
        return own + [name for child, part in children.items() for name in within(f"{prefix}{child}.", part)]

    return within("", model)


def split_at(model, unit, before, after):
    """The map that `device_map="auto"` makes if the first device is full just before this unit."""
    names = units(model)
    return {name: before if index < names.index(unit) else after for index, name in enumerate(names)}
