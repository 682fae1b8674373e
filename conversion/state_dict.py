"""This name has moved."""

from conversion.checkpoint import checkpoint_from_state_dict

StateDictCheckpoint = checkpoint_from_state_dict
