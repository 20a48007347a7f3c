"""The part of Caffe's format that concerns inference, with the `layers` of files from before 2015."""

from litekiln.parsers.messages import message_class

# The layer type behind each number in the old format, under its old name and its new.
_OLD_TYPES = """
0:NONE:None 1:ACCURACY:Accuracy 2:BNLL:BNLL 3:CONCAT:Concat 4:CONVOLUTION:Convolution 5:DATA:Data
6:DROPOUT:Dropout 7:EUCLIDEAN_LOSS:EuclideanLoss 8:FLATTEN:Flatten 9:HDF5_DATA:HDF5Data
10:HDF5_OUTPUT:HDF5Output 11:IM2COL:Im2col 12:IMAGE_DATA:ImageData 13:INFOGAIN_LOSS:InfogainLoss
14:INNER_PRODUCT:InnerProduct 15:LRN:LRN 16:MULTINOMIAL_LOGISTIC_LOSS:MultinomialLogisticLoss
17:POOLING:Pooling 18:RELU:ReLU 19:SIGMOID:Sigmoid 20:SOFTMAX:Softmax 21:SOFTMAX_LOSS:SoftmaxWithLoss
22:SPLIT:Split 23:TANH:TanH 24:WINDOW_DATA:WindowData 25:ELTWISE:Eltwise 26:POWER:Power
27:SIGMOID_CROSS_ENTROPY_LOSS:SigmoidCrossEntropyLoss 28:HINGE_LOSS:HingeLoss 29:MEMORY_DATA:MemoryData
30:ARGMAX:ArgMax 31:THRESHOLD:Threshold 32:DUMMY_DATA:DummyData 33:SLICE:Slice 34:MVN:MVN 35:ABSVAL:AbsVal
36:SILENCE:Silence 37:CONTRASTIVE_LOSS:ContrastiveLoss 38:EXP:Exp 39:DECONVOLUTION:Deconvolution
"""
OLD_LAYER_TYPES = {
    int(number): (old, new) for number, old, new in (entry.split(":") for entry in _OLD_TYPES.split())
}

ENUMS = {
    "Phase": {"TRAIN": 0, "TEST": 1},
    "Engine": {"DEFAULT": 0, "CAFFE": 1, "CUDNN": 2},
    "PoolMethod": {"MAX": 0, "AVE": 1, "STOCHASTIC": 2},
    "RoundMode": {"CEIL": 0, "FLOOR": 1},
    "Operation": {"PROD": 0, "SUM": 1, "MAX": 2},
    "Region": {"ACROSS_CHANNELS": 0, "WITHIN_CHANNEL": 1},
    "BoxCode": {"CORNER": 1, "CENTER_SIZE": 2, "CORNER_SIZE": 3},
    "OldType": {old: number for number, (old, _) in OLD_LAYER_TYPES.items()},
}

# Nothing inside a field of the type `Training` matters to inference.
_MESSAGES = {
    "NetParameter": """
        name=1:string layers=2:OldLayer* input=3:string* input_dim=4:int32* force_backward=5:bool
        state=6:Training debug_info=7:bool input_shape=8:Shape* layer=100:Layer*
    """,
    "Layer": """
        name=1:string type=2:string bottom=3:string* top=4:string* loss_weight=5:float* param=6:Training*
        blobs=7:Blob* include=8:Rule* exclude=9:Rule* phase=10:Phase propagate_down=11:bool*
        argmax_param=103:ArgMax concat_param=104:Concat convolution_param=106:Convolution
        dropout_param=108:Dropout eltwise_param=110:Eltwise inner_product_param=117:InnerProduct
        lrn_param=118:LRN pooling_param=121:Pooling power_param=122:Power relu_param=123:ReLU
        sigmoid_param=124:Training softmax_param=125:Softmax slice_param=126:Slice tanh_param=127:Training
        prelu_param=131:PReLU reshape_param=133:Reshape flatten_param=135:Flatten
        batch_norm_param=139:BatchNorm elu_param=140:ELU bias_param=141:Bias scale_param=142:Scale
        input_param=143:Input crop_param=144:Crop upsample_param=149:Upsample
        permute_param=202:Permute prior_box_param=203:PriorBox detection_output_param=204:DetectionOutput
        norm_param=206:Normalize
    """,
    "OldLayer": """
        bottom=2:string* top=3:string* name=4:string type=5:OldType blobs=6:Blob* blobs_lr=7:float*
        weight_decay=8:float* concat_param=9:Concat convolution_param=10:Convolution dropout_param=12:Dropout
        inner_product_param=17:InnerProduct lrn_param=18:LRN pooling_param=19:Pooling power_param=21:Power
        argmax_param=23:ArgMax eltwise_param=24:Eltwise relu_param=30:ReLU slice_param=31:Slice
        include=32:Rule* exclude=33:Rule* loss_weight=35:float* softmax_param=39:Softmax param=1001:string*
    """,
    "Training": "",
    "Rule": "phase=1:Phase min_level=2:int32 max_level=3:int32 stage=4:string* not_stage=5:string*",
    "Shape": "dim=1:int64*",
    "Blob": """
        num=1:int32 channels=2:int32 height=3:int32 width=4:int32 data=5:float* diff=6:float* shape=7:Shape
        double_data=8:double*
    """,
    "ArgMax": "out_max_val=1:bool top_k=2:uint32 axis=3:int32",
    "BatchNorm": "use_global_stats=1:bool moving_average_fraction=2:float eps=3:float",
    "Bias": "axis=1:int32 num_axes=2:int32 filler=3:Training",
    "Concat": "concat_dim=1:uint32 axis=2:int32",
    "Convolution": """
        num_output=1:uint32 bias_term=2:bool pad=3:uint32* kernel_size=4:uint32* group=5:uint32
        stride=6:uint32* weight_filler=7:Training bias_filler=8:Training pad_h=9:uint32 pad_w=10:uint32
        kernel_h=11:uint32 kernel_w=12:uint32 stride_h=13:uint32 stride_w=14:uint32 engine=15:Engine
        axis=16:int32 force_nd_im2col=17:bool dilation=18:uint32*
    """,
    "Crop": "axis=1:int32 offset=2:uint32*",
    "DetectionOutput": """
        num_classes=1:uint32 share_location=2:bool background_label_id=3:int32 nms_param=4:Suppression
        save_output_param=5:Training code_type=6:BoxCode keep_top_k=7:int32 variance_encoded_in_target=8:bool
        confidence_threshold=9:float visualize=10:bool visualize_threshold=11:float save_file=12:string
    """,
    "Dropout": "dropout_ratio=1:float",
    "ELU": "alpha=1:float",
    "Eltwise": "operation=1:Operation coeff=2:float* stable_prod_grad=3:bool",
    "Flatten": "axis=1:int32 end_axis=2:int32",
    "InnerProduct": """
        num_output=1:uint32 bias_term=2:bool weight_filler=3:Training bias_filler=4:Training axis=5:int32
        transpose=6:bool
    """,
    "Input": "shape=1:Shape*",
    "LRN": "local_size=1:uint32 alpha=2:float beta=3:float norm_region=4:Region k=5:float engine=6:Engine",
    "Normalize": "across_spatial=1:bool scale_filler=2:Training channel_shared=3:bool eps=4:float",
    "Permute": "order=1:uint32*",
    "Pooling": """
        pool=1:PoolMethod kernel_size=2:uint32 stride=3:uint32 pad=4:uint32 kernel_h=5:uint32
        kernel_w=6:uint32 stride_h=7:uint32 stride_w=8:uint32 pad_h=9:uint32 pad_w=10:uint32 engine=11:Engine
        global_pooling=12:bool round_mode=13:RoundMode
    """,
    "Power": "power=1:float scale=2:float shift=3:float",
    "PReLU": "filler=1:Training channel_shared=2:bool",
    "PriorBox": """
        min_size=1:float* max_size=2:float* aspect_ratio=3:float* flip=4:bool clip=5:bool variance=6:float*
        img_size=7:uint32 img_h=8:uint32 img_w=9:uint32 step=10:float step_h=11:float step_w=12:float
        offset=13:float
    """,
    "ReLU": "negative_slope=1:float engine=2:Engine",
    "Reshape": "shape=1:Shape axis=2:int32 num_axes=3:int32",
    "Scale": "axis=1:int32 num_axes=2:int32 filler=3:Training bias_term=4:bool bias_filler=5:Training",
    "Slice": "slice_dim=1:uint32 slice_point=2:uint32* axis=3:int32",
    "Softmax": "engine=1:Engine axis=2:int32",
    "Suppression": "nms_threshold=1:float top_k=2:int32 eta=3:float",
    "Upsample": "scale=1:float",
}

NetParameter = message_class("NetParameter", _MESSAGES, ENUMS)
