"""What the controller and the workers exchange."""
