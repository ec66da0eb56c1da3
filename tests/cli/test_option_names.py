import ast

from tests.support import ROOT


def test_an_option_whose_metavar_is_its_name_states_its_flag():
    """Otherwise some releases of typer spell the flag as the metavar: --ARCH for --arch."""
    checked = 0
    for path in (ROOT / "cktune/cli").glob("*.py"):
        for parameter in ast.walk(ast.parse(path.read_text())):
            if not (isinstance(parameter, ast.arg) and parameter.annotation):
                continue
            for call in ast.walk(parameter.annotation):
                is_option = isinstance(call, ast.Call) and ast.unparse(call.func) == "Option"
                if is_option and f"metavar='{parameter.arg.upper()}'" in ast.unparse(call):
                    assert call.args, f"{path.name}: {parameter.arg}"
                    checked += 1
    assert checked >= 7
