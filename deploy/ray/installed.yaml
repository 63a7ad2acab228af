# For a cluster that has Sliceway on every node. See docs/ray-jobs.md.
env_vars:
  # `ray job stop` kills the job after this long. Keep it above --drain-timeout.
  RAY_JOB_STOP_WAIT_TIME_S: "30"
