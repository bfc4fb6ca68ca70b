"""Helpers for tests of HTML reports."""

from functools import cache

from moralprobe.report import figure_export, style

_render_figure = figure_export.render_figure


@cache
def _render_cached_blank_figure(narrow):
    return _render_figure(lambda: style.create_figure()[0], narrow=narrow)


def render_blank_figure(draw, narrow=False):
    """A fast stub for `figure_export.render_figure`, for tests that do not inspect figures."""
    return _render_cached_blank_figure(narrow)


def expand_details(page):
    page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")


def find_overflowing_elements(page):
    """Return the HTML of each visible element that overflows the viewport or its own box."""
    return page.evaluate(
        """() => [...document.querySelectorAll('main :is(table, td, th, img, p, dd, h1, .verdict, .tokens)')]
        .filter(element => element.checkVisibility())
        .filter(element => element.getBoundingClientRect().right > innerWidth + 1
            || element.scrollWidth > element.clientWidth + 1 && getComputedStyle(element).display != 'inline')
        .map(element => element.outerHTML.slice(0, 120))"""
    )
