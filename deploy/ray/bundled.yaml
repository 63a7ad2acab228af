# For a cluster that has only Ray: each node installs what `make ray-bundle` wrote. Paths are from
# the repository's root. See docs/ray-jobs.md.

# Never the source tree, which would hide the installed package and its C++ kernels.
working_dir: dist/ray
pip: dist/ray/requirements.txt
config:
  setup_timeout_seconds: 900
env_vars:
  # `ray job stop` kills the job after this long. Keep it above --drain-timeout.
  RAY_JOB_STOP_WAIT_TIME_S: "30"
