"""The Data tab: what will the model learn?"""
