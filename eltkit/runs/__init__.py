"""Reading a run's folder or a record, opening its model, and starting a run.

Importing this does not import the script, and so not torch. Only the functions that need the script import it.
"""

from eltkit.runs.folder import Metrics, StoredRun, find_runs, is_finished, is_record, read_runs, read_submission
from eltkit.runs.launcher import SCRIPT, clean_environment, knob_variables, launch, launch_command, parse_settings
from eltkit.runs.model import Run, add_run_script, open_run, stored_config

__all__ = [
    "SCRIPT",
    "Metrics",
    "Run",
    "StoredRun",
    "add_run_script",
    "clean_environment",
    "find_runs",
    "is_finished",
    "is_record",
    "knob_variables",
    "launch",
    "launch_command",
    "open_run",
    "parse_settings",
    "read_runs",
    "read_submission",
    "stored_config",
]
