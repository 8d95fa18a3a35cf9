"""Draws speed-ups as bars on a logarithmic axis."""

import math
from html import escape

LEFT, DECADE, PITCH, TOP = 330, 130, 22, 40


def draw_chart(bars: list[tuple[str, str, float]]) -> str:
    """Each bar is the work, the peer, and how many times faster Lockstep is. Returns SVG."""
    decades = max(1, math.ceil(math.log10(max(ratio for _, _, ratio in bars))))
    width, bottom = LEFT + DECADE * decades + 60, TOP + PITCH * len(bars)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom + 30}" '
        'font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="10" y="22" font-weight="bold">Times faster than the peer, on the CPU</text>',
    ]
    for decade in range(decades + 1):
        x = LEFT + DECADE * decade
        parts.append(f'<path d="M{x} {TOP}V{bottom}" stroke="#ccc"/>')
        parts.append(f'<text x="{x}" y="{bottom + 18}" text-anchor="middle">{10**decade}</text>')
    for index, (work, peer, ratio) in enumerate(bars):
        y = TOP + PITCH * index + PITCH // 2
        end = LEFT + round(DECADE * math.log10(ratio))
        figure = f"{ratio:.1f}" if ratio < 100 else f"{ratio:.0f}"
        parts.append(f'<text x="10" y="{y + 4}">{escape(work)}</text>')
        parts.append(f'<text x="175" y="{y + 4}" fill="#666">{escape(peer)}</text>')
        parts.append(f'<path d="M{LEFT} {y}H{end}" stroke="#2a6fb0" stroke-width="14"/>')
        parts.append(f'<text x="{max(end, LEFT) + 5}" y="{y + 4}">{figure}</text>')
    return "\n".join([*parts, "</svg>\n"])
