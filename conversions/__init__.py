"""From a stock checkpoint to a pruned model or a Hub repository."""
