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
    """A process is gone that only starting all of them again can replace.

    Its status tells our own launchers to do that, and users see it as 1.
    """

    status = 70


class StoppedUnsaved(RunError):
    """A signal has stopped a run that could not be saved. It resumes from its last checkpoint."""

    status = 75
