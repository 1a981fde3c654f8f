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
