import importlib
import subprocess
import sys
import warnings
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
JOBS = importlib.import_module("benchmarks.jobs").JOBS
FIRST_CALLS = importlib.import_module("benchmarks.startup_jobs").FIRST_CALLS


class Jobs:
    params = ([name for name in JOBS if not name.startswith(("start-up", "first call", "peers"))],)
    param_names = ("job",)
    timeout = 300

    def setup(self, name):
        warnings.simplefilter("ignore")
        self.run = JOBS[name]().ours
        self.run()

    def time_job(self, name):
        self.run()

    def peakmem_job(self, name):
        self.run()


class FirstCall:
    params = (list(FIRST_CALLS), ["warm", "cold"])
    param_names = ("estimator", "cache")
    timeout, repeat = 300, 2

    def setup(self, estimator, cache):
        if cache == "warm":
            subprocess.run([sys.executable, "-Wignore", "-c", FIRST_CALLS[estimator]], check=True)

    def timeraw_first_call(self, estimator, cache):
        empty = "import os, tempfile; folder = tempfile.TemporaryDirectory(); "
        empty += "os.environ['NUMBA_CACHE_DIR'] = folder.name"
        return FIRST_CALLS[estimator], empty if cache == "cold" else ""
