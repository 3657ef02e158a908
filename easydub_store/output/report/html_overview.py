"""The heat map as an HTML table, whose names wrap to fit any screen."""

from easydub_store.output.report.names import name_as_html
from easydub_store.output.report.overview import Overview, Tile


def overview_table(overview: Overview) -> str:
    headings = "".join(
        f'<th scope="col" title="{board.counts}">set {board.forget_set} '
        f'<span class="counts">{board.n_models} v {board.n_oracles}</span></th>'
        for board in overview.boards
    )
    rows = "".join(
        f'<tr><th scope="row" class="method">{name_as_html(name)}</th>'
        f"{''.join(_cell(tiles.get(column)) for column in range(len(overview.boards)))}</tr>"
        for name, tiles in overview.rows
    )
    head = f'<thead><tr><th scope="col" class="method">method</th>{headings}</tr></thead>'
    return f'<div class="scroll"><table class="heat">{head}<tbody>{rows}</tbody></table></div>'


def _cell(tile: Tile | None) -> str:
    return f'<td style="background:{tile.paint};color:{tile.ink}">{tile.text}</td>' if tile else "<td></td>"
