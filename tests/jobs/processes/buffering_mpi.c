/* Makes an MPI library behave as UCX may: a send is reported as finished at once, but its bytes
 * leave only during a later call that makes progress. The test loads this with LD_PRELOAD. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static struct {
    void *bytes;
    int count, peer, tag;
    MPI_Comm comm;
} held;

static void send_held(void) {
    if (!held.bytes) return;
    PMPI_Send(held.bytes, held.count, MPI_UINT8_T, held.peer, held.tag, held.comm);
    free(held.bytes);
    held.bytes = NULL;
}

int MPI_Isend(const void *bytes, int count, MPI_Datatype type, int peer, int tag, MPI_Comm comm,
              MPI_Request *request) {
    send_held();
    held.bytes = memcpy(malloc(count), bytes, count);
    held.count = count, held.peer = peer, held.tag = tag, held.comm = comm;
    fputs("a send is held\n", stderr);
    *request = MPI_REQUEST_NULL;
    return MPI_SUCCESS;
}

int MPI_Iprobe(int peer, int tag, MPI_Comm comm, int *is_there, MPI_Status *status) {
    send_held();
    return PMPI_Iprobe(peer, tag, comm, is_there, status);
}

int MPI_Test(MPI_Request *request, int *is_finished, MPI_Status *status) {
    if (*request != MPI_REQUEST_NULL) send_held();
    return PMPI_Test(request, is_finished, status);
}
