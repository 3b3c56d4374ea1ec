# SGLang's official image, with QCFuse as its plugin. docs/sglang.md says how to run it.
FROM lmsysorg/sglang:v1.0.1

COPY . /opt/qcfuse
# The constraints keep the versions that SGLang's kernels were built for.
RUN python3 -m pip list --format=freeze | grep -iE '^(sglang|torch|triton|transformers|tokenizers)==' > /tmp/kept.txt \
    && python3 -m pip install --no-cache-dir --constraint /tmp/kept.txt /opt/qcfuse

ENV QCFUSE_FIND=1 QCFUSE_STORE=/store/kb
VOLUME /store
EXPOSE 30000
ENTRYPOINT ["sglang", "serve", "--host", "0.0.0.0", "--enable-cache-report", "--enable-metrics"]
