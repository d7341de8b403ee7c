"""Runs Schemathesis against a real server that has a finished job, and fails on any server error."""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx
from installation import Installation, postgres, row_sum

_CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
# Random text is no module and no identifier, and would hide all that lies beyond them.
_HOOKS = """
import schemathesis

@schemathesis.hook
def before_call(context, case, kwargs):
    if len(repr((case.body, case.query, case.path_parameters))) % 3:
        if isinstance(case.body, dict):
            case.body["module"] = KNOWN["module"]
        elif isinstance(case.body, str):
            case.body = KNOWN["module"]
        case.path_parameters = {name: KNOWN.get(name, value) for name, value in (case.path_parameters or {}).items()}
"""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--database", choices=["postgresql", "sqlite"], default="postgresql")
    parser.add_argument("--examples", default="100", help="for each operation")
    options = parser.parse_args()
    with ExitStack() as stack:
        server = stack.enter_context(postgres()) if options.database == "postgresql" else None
        installation = stack.enter_context(Installation(server and server.url))
        url, module = installation.start("serve", "--no-worker", "--port", 0).url, row_sum("n")
        worker = installation.start("worker", "--target", "cpu")
        with httpx.Client(base_url=f"{url}/v1", timeout=130, trust_env=False) as http:
            job = http.post("jobs?target=cpu&trials=2", content=module).json()
            assert http.get(f"jobs/{job['id']}?wait=120").json()["status"] == "succeeded"
        worker.stop()
        known = {"module": module, "job_id": job["id"], "key": job["tasks"][0]["workload"]}
        (hooks := installation.folder / "hooks.py").write_text(f"KNOWN = {json.dumps(known)}\n{_HOOKS}")
        program = Path(sys.executable).with_name("schemathesis")
        command = [program, "run", f"{url}/openapi.json", "--checks", _CHECKS, "--max-examples", options.examples]
        # A stateful run would follow the queued jobs that it makes, and no worker is left to end them.
        command += ["--phases", "examples,coverage,fuzzing", "--seed", "1"]
        environment = installation.environment | {"SCHEMATHESIS_HOOKS": str(hooks), "no_proxy": "*"}
        if status := subprocess.run(command, cwd=installation.folder, env=environment).returncode:
            installation.print_logs()
        return status


if __name__ == "__main__":
    sys.exit(main())
