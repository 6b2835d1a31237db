"""Users' text stays text, wherever it is written."""


def for_spreadsheet(text: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    return f"'{text}" if text != "-" and text.startswith(tuple("=+-@\t\r")) else text
