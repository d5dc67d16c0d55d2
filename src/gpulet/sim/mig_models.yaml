# The GPU instance profiles of each model that can do MIG. A GPU is of a model if the model is a
# word of its name, and its memory rounded up to GiB is the model's.
- model: H100
  memoryGib: 80
  profiles:
    - {name: 1g.10gb, id: 19, kind: 0, count: 7, size: 1, starts: [0, 1, 2, 3, 4, 5, 6],
       memoryMib: 9984, multiprocessors: 16, engines: {copy: 1, decoder: 1, jpeg: 1}}
    - {name: 1g.10gb+me, id: 20, kind: 7, count: 1, size: 1, starts: [0, 1, 2, 3, 4, 5, 6],
       memoryMib: 9984, multiprocessors: 16, engines: {copy: 1, decoder: 1, jpeg: 1, ofa: 1}}
    - {name: 1g.20gb, id: 15, kind: 9, count: 4, size: 2, starts: [0, 2, 4, 6],
       memoryMib: 20096, multiprocessors: 26, engines: {copy: 1, decoder: 1, jpeg: 1}}
    - {name: 2g.20gb, id: 14, kind: 1, count: 3, size: 2, starts: [0, 2, 4],
       memoryMib: 20096, multiprocessors: 32, engines: {copy: 2, decoder: 2, jpeg: 2}}
    - {name: 3g.40gb, id: 9, kind: 2, count: 2, size: 4, starts: [0, 4],
       memoryMib: 40448, multiprocessors: 60, engines: {copy: 3, decoder: 3, jpeg: 3}}
    - {name: 4g.40gb, id: 5, kind: 3, count: 1, size: 4, starts: [0],
       memoryMib: 40448, multiprocessors: 64, engines: {copy: 4, decoder: 4, jpeg: 4}}
    - {name: 7g.80gb, id: 0, kind: 4, count: 1, size: 8, starts: [0],
       memoryMib: 81152, multiprocessors: 132, engines: {copy: 8, decoder: 7, jpeg: 7, ofa: 1}}
- model: A100
  memoryGib: 40
  profiles:
    - {name: 1g.5gb, id: 19, kind: 0, count: 7, size: 1, starts: [0, 1, 2, 3, 4, 5, 6],
       memoryMib: 4864, multiprocessors: 14, engines: {copy: 1}}
    - {name: 1g.5gb+me, id: 20, kind: 7, count: 1, size: 1, starts: [0, 1, 2, 3, 4, 5, 6],
       memoryMib: 4864, multiprocessors: 14, engines: {copy: 1, decoder: 1, jpeg: 1, ofa: 1}}
    - {name: 1g.10gb, id: 15, kind: 9, count: 4, size: 2, starts: [0, 2, 4, 6],
       memoryMib: 9856, multiprocessors: 14, engines: {copy: 1, decoder: 1}}
    - {name: 2g.10gb, id: 14, kind: 1, count: 3, size: 2, starts: [0, 2, 4],
       memoryMib: 9856, multiprocessors: 28, engines: {copy: 2, decoder: 1}}
    - {name: 3g.20gb, id: 9, kind: 2, count: 2, size: 4, starts: [0, 4],
       memoryMib: 19968, multiprocessors: 42, engines: {copy: 3, decoder: 2}}
    - {name: 4g.20gb, id: 5, kind: 3, count: 1, size: 4, starts: [0],
       memoryMib: 19968, multiprocessors: 56, engines: {copy: 4, decoder: 2}}
    - {name: 7g.40gb, id: 0, kind: 4, count: 1, size: 8, starts: [0],
       memoryMib: 40192, multiprocessors: 98, engines: {copy: 7, decoder: 5, jpeg: 1, ofa: 1}}
- model: A100
  memoryGib: 80
  profiles:
    - {name: 1g.10gb, id: 19, kind: 0, count: 7, size: 1, starts: [0, 1, 2, 3, 4, 5, 6],
       memoryMib: 9728, multiprocessors: 14, engines: {copy: 1}}
    - {name: 1g.10gb+me, id: 20, kind: 7, count: 1, size: 1, starts: [0, 1, 2, 3, 4, 5, 6],
       memoryMib: 9728, multiprocessors: 14, engines: {copy: 1, decoder: 1, jpeg: 1, ofa: 1}}
    - {name: 1g.20gb, id: 15, kind: 9, count: 4, size: 2, starts: [0, 2, 4, 6],
       memoryMib: 19968, multiprocessors: 14, engines: {copy: 1, decoder: 1}}
    - {name: 2g.20gb, id: 14, kind: 1, count: 3, size: 2, starts: [0, 2, 4],
       memoryMib: 19968, multiprocessors: 28, engines: {copy: 2, decoder: 1}}
    - {name: 3g.40gb, id: 9, kind: 2, count: 2, size: 4, starts: [0, 4],
       memoryMib: 40192, multiprocessors: 42, engines: {copy: 3, decoder: 2}}
    - {name: 4g.40gb, id: 5, kind: 3, count: 1, size: 4, starts: [0],
       memoryMib: 40192, multiprocessors: 56, engines: {copy: 4, decoder: 2}}
    - {name: 7g.80gb, id: 0, kind: 4, count: 1, size: 8, starts: [0],
       memoryMib: 80384, multiprocessors: 98, engines: {copy: 7, decoder: 5, jpeg: 1, ofa: 1}}
- model: A30
  memoryGib: 24
  profiles:
    - {name: 1g.6gb, id: 14, kind: 0, count: 4, size: 1, starts: [0, 1, 2, 3],
       memoryMib: 5952, multiprocessors: 14, engines: {copy: 1, decoder: 1}}
    - {name: 1g.6gb+me, id: 21, kind: 7, count: 1, size: 1, starts: [0, 1, 2, 3],
       memoryMib: 5952, multiprocessors: 14, engines: {copy: 1, decoder: 1, jpeg: 1, ofa: 1}}
    - {name: 2g.12gb, id: 5, kind: 1, count: 2, size: 2, starts: [0, 2],
       memoryMib: 11968, multiprocessors: 28, engines: {copy: 2, decoder: 2}}
    - {name: 2g.12gb+me, id: 6, kind: 8, count: 1, size: 2, starts: [0, 2],
       memoryMib: 11968, multiprocessors: 28, engines: {copy: 2, decoder: 2, jpeg: 1, ofa: 1}}
    - {name: 4g.24gb, id: 0, kind: 3, count: 1, size: 4, starts: [0],
       memoryMib: 24000, multiprocessors: 56, engines: {copy: 4, decoder: 4, jpeg: 1, ofa: 1}}
