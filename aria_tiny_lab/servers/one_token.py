"""Ask a server for one greedy token.

When llama.cpp chooses a token that is part of a character, it gives no logprobs, or fails with HTTP 500. A grammar
makes it choose a whole one, and leaves the logprobs as they are, since it takes them from before sampling.
"""

from contextlib import suppress

from aria_tiny_lab.servers.client import SERVER_ERROR, Client, Refused
from aria_tiny_lab.servers.documents import Json

WHOLE_CHARACTER = {"grammar": 'root ::= "a"'}


class OneToken:
    def __init__(self, client: Client) -> None:
        self.client = client
        self._needs_grammar = False

    def ask(self, endpoint: str, body: Json) -> Json:
        body = body | {"max_tokens": 1, "temperature": 0}
        if self._needs_grammar:
            return self.client.api(endpoint, body | WHOLE_CHARACTER)
        try:
            return self.client.api(endpoint, body)
        except Refused as error:
            if error.status == SERVER_ERROR:
                with suppress(Refused):
                    answer = self.client.api(endpoint, body | WHOLE_CHARACTER)
                    self._needs_grammar = True
                    return answer
            raise error
