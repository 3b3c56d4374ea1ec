# SGLang's official image, with QCFuse as its plugin. Build it, and run:
# docker run --gpus all --ipc host -p 127.0.0.1:30000:30000 -v qcfuse:/store IMAGE --model-path MODEL
FROM lmsysorg/sglang:v1.0.1

COPY . /opt/qcfuse
# The constraints keep the versions that SGLang's kernels were built for.
RUN python3 -m pip list --format=freeze | grep -iE '^(sglang|torch|triton|transformers|tokenizers)==' > /tmp/kept.txt \
    && python3 -m pip install --no-cache-dir --constraint /tmp/kept.txt /opt/qcfuse

ENV QCFUSE_FIND=1 QCFUSE_STORE=/store/kb
VOLUME /store
EXPOSE 30000
ENTRYPOINT ["sglang", "serve", "--host", "0.0.0.0", "--enable-cache-report", "--enable-metrics"]
