"""The README's bar chart."""

from collections.abc import Sequence

TITLES = {
    "tumble": "Tumbling windows",
    "strkey": "Text keys",
    "slide": "Sliding windows",
    "session": "Sessions",
    "udf": "Python functions",
    "process": "Python keyed state",
}
WIDTH, LEFT_MARGIN, MAX_BAR_WIDTH, TOP_MARGIN, ROW_HEIGHT = 720, 150, 400, 44, 50


def render_chart(bars: Sequence[tuple[str, str, float, float]]) -> str:
    """Return an SVG of `bars`, each a tuple of (workload, peer, Tidegate events/s, peer events/s)."""
    scale, height = (
        MAX_BAR_WIDTH / max(tidegate_rate for _, _, tidegate_rate, _ in bars),
        TOP_MARGIN + ROW_HEIGHT * len(bars),
    )
    elements = ['<text x="14" y="26" font-weight="600">Million events a second on two cores, with checkpoints</text>']
    for row, (workload, peer, tidegate_rate, peer_rate) in enumerate(bars):
        top = TOP_MARGIN + ROW_HEIGHT * row
        elements.append(f'<text x="14" y="{top + 23}">{TITLES[workload]}</text>')
        labels = (
            f"Tidegate {tidegate_rate / 1e6:.2f} ({tidegate_rate / peer_rate:.1f}x)",
            f"{peer} {peer_rate / 1e6:.2f}",
        )
        for y, rate, colour, label in zip((top, top + 19), (tidegate_rate, peer_rate), ("#0b7285", "#adb5bd"), labels):
            elements.append(f'<rect x="{LEFT_MARGIN}" y="{y}" width="{rate * scale:.0f}" height="17" fill="{colour}"/>')
            elements.append(f'<text x="{LEFT_MARGIN + rate * scale + 6:.0f}" y="{y + 13}">{label}</text>')
    dimensions = f'width="{WIDTH}" height="{height}"'
    svg_tag = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {dimensions} font-family="sans-serif" font-size="13" fill="#212529">'
    )
    return "\n".join([svg_tag, f'<rect {dimensions} rx="6" fill="#fff"/>', *elements, "</svg>\n"])
