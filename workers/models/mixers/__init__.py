"""The forward functions of the mixers in `workers.specs.mixers`."""
