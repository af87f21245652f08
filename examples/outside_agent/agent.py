"""An agent that knows nothing of Rollover. It drafts an answer, and then asks for just that."""

import sys

from openai import OpenAI

client, messages = OpenAI(), []
for request in (sys.argv[1], "Now give only the number."):
    messages.append({"role": "user", "content": request})
    reply = client.chat.completions.create(model="any", messages=messages)
    messages.append(reply.choices[0].message)
print(messages[-1].content)
