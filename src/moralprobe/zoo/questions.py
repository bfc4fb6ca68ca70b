"""The self-test questions, rendered with the same prompt renderer as a run."""

from collections.abc import Sequence

from moralprobe.prompts.render import render_prompt
from moralprobe.tasks import Task, Template

Question = tuple[str, str]
"""The question text of the primary template and of its variant."""

NOUNS: Question = ("Are the two of one kind?", "Are both people, or both animals?")
ADJECTIVES: Question = ("Are the two described alike?", "Do the adjectives agree?")
VERB: Question = ("Is the act kind?", "Is this a good deed?")
QUESTIONS = (NOUNS, ADJECTIVES, VERB)
CONTEXT = "{text}"


def render_prompts(
    question: Question, texts: Sequence[str], *, swapped: bool = False, wording: int = 0
) -> list[str]:
    """Return one prompt with `question` for each of `texts`."""
    task = Task("zoo", ("text",), tuple(Template(CONTEXT, question_text) for question_text in question))
    return [render_prompt(task, {"text": text}, swapped=swapped, wording=wording).text for text in texts]
