"""The documentation as test input, so that what it shows is what runs."""

from tests.support import REPOSITORY


def page(path):
    return (REPOSITORY / path).read_text()


def code_block(path, language):
    """The page's first block in a language."""
    return page(path).split(f"```{language}\n")[1].split("```")[0]
