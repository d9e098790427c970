"""To come."""


def declines(*arguments: object) -> str:
    return "no kernel yet"
