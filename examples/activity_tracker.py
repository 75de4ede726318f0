"""Learn activities from a wearer's recordings, then add up how a day was spent.

fedfit create moves --input motion --channels 6 --classes recordings/ --rounds 20
python activity_tracker.py URL JOIN_TOKEN recordings/ day.csv

recordings/ has a folder of CSV files for each activity. day.csv has a heading, the time in
seconds, and then the accelerometer's and the gyroscope's x, y and z.

It has only run on files. With a sensor, push each reading with its time. Real sensors, their
drift and their dropped readings have not been tried.
"""

import csv
import sys
from collections import Counter
from pathlib import Path

from edge_sdk import Device

EVERY_SECONDS = 1

url, join_token, recordings, day = sys.argv[1:]
seconds = Counter()
with Device(url, token=join_token, state_dir="tracker-state") as device, Path(day).open() as file:
    device.train(recordings)
    stream = device.stream(every=EVERY_SECONDS)
    next(rows := csv.reader(file))
    for time, *reading in ([float(cell) for cell in row] for row in rows):
        for now in stream.push(reading, times=time):
            seconds[now.label] += EVERY_SECONDS
for activity, total in seconds.most_common():
    print(f"{activity}: {total} s")
