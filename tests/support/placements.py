"""What a compile decided about the weights' placements."""


def splits_of(unit):
    """By key: how tensor parallelism splits each weight that it splits."""
    found = {
        key: unit.states[key].placement.split_on(unit.mesh.tensor) for key in unit.model.weights
    }
    return {key: split for key, split in found.items() if split}


def held_share(unit):
    """The share of the model's elements that the placements leave to a rank."""
    weights = unit.model.weights
    own = sum(unit.states[key].type.numel for key in weights)
    return own / sum(weight.full_type.numel for weight in weights.values())
