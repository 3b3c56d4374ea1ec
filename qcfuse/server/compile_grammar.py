"""A program that compiles the grammar on its standard input, within the CPU seconds given as its argument.

It prints whether that failed, and llguidance's messages. It imports little, so that it starts at once.
"""

import json
import signal
import sys

if __name__ == "__main__":
    from llguidance import LLMatcher

    grammar = sys.stdin.read()
    signal.setitimer(signal.ITIMER_PROF, float(sys.argv[1]))  # Its signal ends the process.
    json.dump(LLMatcher.validate_grammar_with_warnings(grammar), sys.stdout)
