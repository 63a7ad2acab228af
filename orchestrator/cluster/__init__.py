"""Places, starts and watches the workers on Ray."""
