"""The failures that a user is told about in one message, with no traceback."""


class UserError(Exception):
    """A failure whose message says everything; `status` is the command's exit status."""

    status: int


class JobError(UserError):
    """The job, its data or its flags are wrong. The message names the file, key and cure."""

    status = 2


class RunError(UserError):
    """A valid job could not go on."""

    status = 1


class PeerLost(RunError):
    """A process has died, and only a restart of all processes can replace it.

    This status tells singa-py's own launchers to restart them. Users see status 1.
    """

    status = 70


class StoppedUnsaved(RunError):
    """A signal has stopped a run that could not be saved. It resumes from its last checkpoint."""

    status = 75
