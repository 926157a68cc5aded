"""A reader with a small context, which must summarise to get through a story. configs/stories.yaml trains it."""

from openai import OpenAI

LINES_A_PAGE = 8
FULL = 256
"""Once the conversation has so many tokens, a summary takes its place."""


def read(prompt: str, base_url: str, api_key: str, model: str) -> str:
    """The prompt is a story, whose last line is a question."""

    def say(text: str, max_tokens: int) -> tuple[str, int]:
        messages.append({"role": "user", "content": text})
        response = client.chat.completions.create(model=model, messages=messages, max_tokens=max_tokens)
        messages.append({"role": "assistant", "content": response.choices[0].message.content})
        return messages[-1]["content"], response.usage.total_tokens

    *lines, question = prompt.splitlines()
    task = {"role": "system", "content": f"You are reading a story, to answer this: {question}"}
    messages, notes = [task], ""
    with OpenAI(base_url=base_url, api_key=api_key) as client:
        for start in range(0, len(lines), LINES_A_PAGE):
            page = " ".join(lines[start : start + LINES_A_PAGE])
            (_, n_tokens), notes = say(f"{notes}{page}\nWhat matters here?", 24), ""
            if n_tokens >= FULL:
                summary, _ = say("Sum up all that you will need to answer.", 32)
                messages, notes = [task], f"So far: {summary}\n"
        return say(f"{notes}{question} Give only the name.", 8)[0]
