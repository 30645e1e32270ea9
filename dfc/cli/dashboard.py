"""`dfc dashboard`: a W&B workspace for comparing seeds."""

import os

from dfc.cli.parsing import Parser
from dfc.common.extras import require
from dfc.errors import DfcError
from dfc.training.wandb_session import locate


def main(argv: list[str]) -> int:
    """Run the command, and return its exit status."""
    parser = Parser(
        prog="dfc dashboard", description="Save a W&B workspace that shows each group of seeds as a mean and a spread."
    )
    add = parser.add_argument
    add("--entity", default=os.environ.get("WANDB_ENTITY", ""), help="user or team (default: your account's)")
    add("--project", help="its name, or team/name (default: WANDB_PROJECT, or else dfc)")
    add("--name", default="Seeds compared", help="the saved view's name")
    add("--datasets", nargs="+", metavar="NAME", help="show only these (default: all)")
    add("--detectors", nargs="+", metavar="NAME", help="detectors in the final results (default: the default table)")
    add("--curves", nargs="+", metavar="NAME", help="detectors drawn over the epochs (default: knn pt_knn df_knn)")
    add("--sets", nargs="+", metavar="NAME", help="OOD sets that get panels of their own (default: none)")
    add("--shifts", nargs="+", metavar="NAME", help="the same for changes, sites and target domains")
    add("--dry-run", action="store_true", help="list the panels and their keys, and contact no server")
    args = parser.parse_args(argv)
    require("The dashboard", "wandb-workspaces")
    from dfc.experiments import dashboard

    project, entity = locate(args.project, args.entity or None)
    lists = ("datasets", "detectors", "curves", "sets", "shifts")
    chosen = {key: getattr(args, key) for key in lists if getattr(args, key)}
    try:
        workspace = dashboard.build_workspace(entity or "", project, args.name, **chosen)
    except ValueError as error:
        raise DfcError(f"W&B does not accept this workspace: {error}") from error
    if not args.dry_run:
        print(dashboard.publish(workspace))
        return 0
    print(f"{workspace.name}, in project {workspace.project}, grouped by {', '.join(dashboard.GROUPS)}")
    for section in workspace.sections:
        print(section.name)
        for title, keys in dashboard.panel_keys(section).items():
            print(f"  {title}: {' '.join(keys)}")
    return 0
