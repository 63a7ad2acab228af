"""One file for each family of models. `workers.specs.architectures` finds them all."""
