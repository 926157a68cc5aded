def goodness(completion):
    return completion.split().count("good") / 5
