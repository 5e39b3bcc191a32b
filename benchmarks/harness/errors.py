"""The two reasons for a missing figure."""


class Unavailable(Exception):
    """This machine lacks something that the measurement needs."""


class Failed(Exception):
    """The measured program did not do its work."""
