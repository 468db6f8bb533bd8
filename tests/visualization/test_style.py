import io

import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager

from weedet_mm.visualization.style import apply_report_style


@pytest.fixture
def chinese_font(tmp_path, monkeypatch):
    """Install a one-glyph font under the name of Windows' CJK font."""
    names, font = [".notdef", "grass"], FontBuilder(1000)
    font.setupGlyphOrder(names)
    font.setupCharacterMap({ord("草"): "grass"})
    font.setupGlyf({name: TTGlyphPen(None).glyph() for name in names})
    font.setupHorizontalMetrics(dict.fromkeys(names, (1000, 0)))
    font.setupHorizontalHeader(ascent=800, descent=-200)
    font.setupNameTable(dict(familyName="Microsoft YaHei", styleName="Regular"))
    font.setupOS2()
    font.setupPost()
    font.save(tmp_path / "font.ttf")
    monkeypatch.setattr(fontManager, "ttflist", [*fontManager.ttflist])
    fontManager.addfont(tmp_path / "font.ttf")


def render_text(text):
    figure = Figure()
    figure.suptitle(text)
    figure.savefig(io.BytesIO(), format="png")


def test_report_style_renders_chinese_with_a_fallback_font(chinese_font, recwarn, caplog):
    with apply_report_style():
        render_text("草 $\\weed$")
    assert not recwarn.list and not caplog.records
    with pytest.warns(UserWarning, match="missing from font"):
        render_text("草")
