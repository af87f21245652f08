#!/bin/bash
grep -c ^ERROR /app/service.txt > /app/count.txt
