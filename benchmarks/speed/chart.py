"""Each job's speeds as bars in SVG, with the best PyTorch as 1."""

from collections.abc import Mapping

from benchmarks.speed.results import Speeds
from benchmarks.speed.trainers import DDP, JAX, LOCAL, MPI, PYTORCH, ZEROMQ

_COLOURS = {
    LOCAL: "#0b5cad",
    MPI: "#4a90d9",
    ZEROMQ: "#9cc3ea",
    PYTORCH: "#c2570c",
    DDP: "#eba875",
    JAX: "#8a8f98",
}
_WIDTH, _TOP, _BAR, _GAP = 720, 44, 16, 14
_BARS_LEFT, _BARS_WIDTH = 250, 340


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y + _BAR - 4:.0f}" {style}>{words}</text>'


def svg(speeds: Mapping[str, Speeds]) -> str:
    bars = {
        job: {kind: speed for kind in _COLOURS if (speed := x.speed(kind, PYTORCH))}
        for job, x in speeds.items()
    }
    unit = _BARS_WIDTH / max((x for job in bars.values() for x in job.values()), default=1)
    title = "Training speed over the best PyTorch (longer is faster)"
    shapes, y = [_text(12, 12, title, 'font-size="15" font-weight="bold"')], _TOP
    for job, lengths in bars.items():
        shapes.append(_text(12, y, job, 'font-weight="bold"'))
        for kind, speed in lengths.items():
            label = f"{speed:.2f} ({speeds[job].best_ms(kind):.3g} ms)"
            shapes += [
                _text(_BARS_LEFT - 8, y, kind, 'text-anchor="end"'),
                f'<rect x="{_BARS_LEFT}" y="{y + 1}" width="{speed * unit:.1f}" '
                f'height="{_BAR - 2}" fill="{_COLOURS[kind]}"/>',
                _text(_BARS_LEFT + speed * unit + 6, y, label),
            ]
            y += _BAR
        y += _GAP
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{y}" '
            f'viewBox="0 0 {_WIDTH} {y}" font-family="sans-serif" font-size="12" fill="#1f2328">',
            f'<title>{title}</title><rect width="100%" height="100%" fill="white"/>',
            *shapes,
            "</svg>\n",
        ]
    )
