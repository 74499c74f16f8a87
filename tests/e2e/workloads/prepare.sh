#!/bin/bash
# Makes the inputs of the long workloads: sources to build, their right products, a Java server,
# and two test suites for file systems.
set -euo pipefail
[ "$RUNXC_FULL" = 1 ] || exit 0

env -u CARGO_TARGET_DIR cargo install --quiet --locked --root suites pjdfstest@0.2.2 fsx@0.3.2

rm -rf source built classes
mkdir source built classes
cp "$RUNXC_KERNEL_SOURCE"/{scripts/{unifdef.c,basic/fixdep.c,include/xalloc.h},usr/gen_init_cpio.c} source
cat >source/Makefile <<'END'
VPATH := $(dir $(MAKEFILE_LIST))
CC = /usr/bin/gcc
CFLAGS = -O2 -w -I$(VPATH) -ffile-prefix-map=$(VPATH)=
all: fixdep gen_init_cpio unifdef
END
env -i PATH=/usr/bin:/bin make --silent -C built -f "$PWD/source/Makefile"

cat >classes/Files.java <<'END'
class Files {
    public static void main(String[] args) throws Exception {
        var server = com.sun.net.httpserver.HttpServer.create(new java.net.InetSocketAddress(80), 0);
        server.setExecutor(java.util.concurrent.Executors.newFixedThreadPool(2));
        server.createContext("/", exchange -> {
            byte[] body = java.nio.file.Files.readAllBytes(java.nio.file.Path.of("/www" + exchange.getRequestURI()));
            exchange.sendResponseHeaders(200, body.length);
            exchange.getResponseBody().write(body);
            exchange.close();
        });
        server.start();
    }
}
END
/usr/bin/javac classes/Files.java
