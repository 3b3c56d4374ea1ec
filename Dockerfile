# SGLang's official image, with QCFuse as its plugin. Build it, and run:
# docker run --gpus all --ipc host -p 127.0.0.1:30000:30000 -v qcfuse:/store IMAGE --model-path MODEL
FROM lmsysorg/sglang:v1.0.1

COPY . /opt/qcfuse
# A worker needs no document readers, embedder or plots, so it gets its own short list of libraries.
RUN python3 -m pip install --no-cache-dir --requirement /opt/qcfuse/requirements/worker.txt \
    && python3 -m pip install --no-cache-dir --no-deps /opt/qcfuse

ENV QCFUSE_FIND=1 QCFUSE_STORE=/store/kb
VOLUME /store
EXPOSE 30000
ENTRYPOINT ["sglang", "serve", "--host", "0.0.0.0", "--enable-cache-report", "--enable-metrics"]
