"""Learning curves as SVG: a row for each task, by update on the left and by time on the right."""

COLOURS = ("#555555", "#d55e00", "#0072b2", "#009e73")
WIDTH, HEIGHT, MARGIN = 340, 190, 50


def draw(tasks):
    """`tasks` maps a title to each policy's runs, which are lists of seconds and rewards."""
    parts = []
    for row, (title, policies) in enumerate(tasks.items()):
        by_update = {
            name: [[(update, reward) for update, (_, reward) in enumerate(run)] for run in runs]
            for name, runs in policies.items()
        }
        for column, (unit, lines) in enumerate({"updates": by_update, "seconds": policies}.items()):
            x, y = MARGIN + column * (WIDTH + MARGIN), 55 + row * (HEIGHT + 70)
            parts.append(f'<g transform="translate({x} {y})">{_panel(title, unit, lines)}</g>')
    for place, (name, colour) in enumerate(zip(policies, COLOURS, strict=False)):
        parts.append(_text(MARGIN + 110 * place, 20, f"— {name}", "start", colour))
    size = f'width="{2 * WIDTH + 3 * MARGIN}" height="{30 + len(tasks) * (HEIGHT + 70)}"'
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">\n'
        f'<rect {size} fill="white"/>\n' + "\n".join(parts) + "\n</svg>\n"
    )


def _panel(title, unit, policies):
    longest = max(run[-1][0] for runs in policies.values() for run in runs)
    parts = [
        f'<rect width="{WIDTH}" height="{HEIGHT}" fill="none" stroke="#bbb"/>',
        _text(WIDTH / 2, -8, f"expected reward, where {title}"),
        _text(WIDTH / 2, HEIGHT + 32, unit),
    ]
    for share in (0, 0.25, 0.5, 0.75, 1):
        parts.append(_text(share * WIDTH, HEIGHT + 16, f"{share * longest:.0f}"))
        parts.append(_text(-6, HEIGHT * (1 - share) + 4, f"{share:g}", "end"))
    for runs, colour in zip(policies.values(), COLOURS, strict=False):
        for run in runs:
            points = " ".join(f"{WIDTH * x / longest:.0f},{HEIGHT * (1 - y):.0f}" for x, y in run)
            parts.append(
                f'<polyline points="{points}" fill="none" stroke="{colour}" opacity=".7"/>'
            )
    return "\n".join(parts)


def _text(x, y, words, anchor="middle", colour="black"):
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}" fill="{colour}">{words}</text>'
