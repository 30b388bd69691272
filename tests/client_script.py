"""Call a public function and pause partway, as a process that `processes.py` starts."""

import json
import select
import signal
import sys

import mrhmm_geo as mg
from mrhmm_geo.execution import progress

SETUP_STEPS = ("Estimating radiometry",)


def main():
    function_name, arguments, options, pause_fraction, setup = json.loads(sys.argv[1])

    def wait_at_pause_fraction(description, completed, total):
        if description not in SETUP_STEPS and completed == int(pause_fraction * total):
            print("paused", flush=True)
            # One long read would miss a signal that came just before it, or to another thread.
            while not select.select([sys.stdin], [], [], 0.05)[0]:
                pass

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without it
    exec(setup, {"sys": sys})
    with progress.register_listener(wait_at_pause_fraction):
        getattr(mg, function_name)(*arguments, **options)


if __name__ == "__main__":
    main()
