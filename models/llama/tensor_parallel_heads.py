"""Under tensor parallelism a rank computes only some heads, and all ranks must keep the same tokens."""

from torch import Tensor, nn


def all_heads(states: Tensor, projection: nn.Module, heads: int) -> Tensor:
    """From this rank's queries or keys (batch, heads, length, head_dim), those of all `heads`, without gradients."""
    if states.shape[1] == heads:
        return states
    from torch.distributed.tensor import DTensor, Shard  # not every build of torch has it

    weight = projection.weight
    if not isinstance(weight, DTensor):
        raise ValueError(
            f"This layer computes {states.shape[1]} of its {heads} heads, and pruning cannot reach the others. "
            "For tensor parallelism, load the model with transformers' distributed_config."
        )
    placements = [Shard(1) if placement.is_shard() else placement for placement in weight.placements]
    return DTensor.from_local(states.detach().contiguous(), weight.device_mesh, placements).full_tensor()
