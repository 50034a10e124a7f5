"""The template engine of the HTML pages."""

import jinja2


def create_environment() -> jinja2.Environment:
    """Create an environment for `templates/` that escapes every value."""
    return jinja2.Environment(
        loader=jinja2.PackageLoader("esslocal.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
