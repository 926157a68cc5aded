import rl4text


class Echo(rl4text.TextGenEnv):
    def reply(self, messages):
        return rl4text.Reply("a")
