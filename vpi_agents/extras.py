"""The error for an optional dependency that is not installed."""


def make_missing_extra_error(cause: str, extra: str) -> ValueError:
    """Return an error that states `cause` and gives the command that installs the package's `extra`."""
    return ValueError(f'{cause}: in the vpi-agents checkout, run pip install ".[{extra}]"')
