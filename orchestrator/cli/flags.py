"""The kinds of flag that several commands share."""

from typing import Annotated

from cyclopts import Group, Parameter

from orchestrator.config.settings import Settings

_SERVER = Group("Server")

Switch = Annotated[bool, Parameter(negative=())]
ServeFlags = Annotated[Settings | None, Parameter(group=_SERVER)]
ConfigFile = Annotated[
    str | None,
    Parameter(group=_SERVER, help="A YAML file of the server's flags. The command line wins."),
]
