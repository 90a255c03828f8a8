"""Hand-written device maps, for any family."""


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
