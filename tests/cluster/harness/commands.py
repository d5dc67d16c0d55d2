import json
import shlex
import subprocess


class CommandError(Exception):
    """A command exited with a status that the caller did not allow."""


def run(*command, stdin="", env=None, allowed_statuses=(0,), timeout_seconds=60):
    """Return what the command printed on standard output."""
    result = subprocess.run(
        command, input=stdin, env=env, capture_output=True, text=True, timeout=timeout_seconds
    )
    if result.returncode not in allowed_statuses:
        output = result.stdout + result.stderr
        raise CommandError(f"{shlex.join(command)} exited {result.returncode}:\n{output}")
    return result.stdout


def kubectl(*arguments, **options):
    return run("kubectl", *arguments, **options)


def get_object(kind, name):
    return json.loads(kubectl("get", kind, name, "--output=json"))
