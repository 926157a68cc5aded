"""A reader with a small context, which must summarise to get through a story. configs/stories.yaml trains it."""

from openai import OpenAI

LINES_A_PAGE = 4


def request(lines: list[str], question: str) -> list[dict]:
    return [
        {"role": "system", "content": "Sum up what answers the question."},
        {"role": "user", "content": f"{' '.join(lines)}\n{question}"},
    ]


def read(prompt: str, base_url: str, api_key: str, model: str) -> str:
    """The prompt is a story, whose last line is a question. Each page is read with only a summary of those before."""
    *lines, question = prompt.splitlines()
    summary = []
    with OpenAI(base_url=base_url, api_key=api_key) as client:
        for start in range(0, len(lines), LINES_A_PAGE):
            messages = request(summary + lines[start : start + LINES_A_PAGE], question)
            response = client.chat.completions.create(model=model, messages=messages, max_tokens=12)
            summary = [response.choices[0].message.content]
    return summary[0]
